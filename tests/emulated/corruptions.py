"""Wrong kernels, made by rewriting PTX."""

import re


def subtract_products(text):
    """``a·b + c`` becomes ``c − a·b`` in each scalar multiply-add."""
    return re.sub(
        r"fma\.rn\.(f\d+)\s+(\S+), (\S+), (\S+), (\S+);",
        r"{ .reg .\1 wrong; neg.\1 wrong, \3; fma.rn.\1 \2, wrong, \4, \5; }",
        text,
    )


def forget_sums(text):
    """Each product on the tensor cores starts from 0, and not from the sum so far."""

    def zeroed(found):
        return found[1] + re.sub(r"%\w+", "0f00000000", found[2])

    text = re.sub(r"(\bmma\.sync[^;]*)(\{[^}]*\};)", zeroed, text)
    return re.sub(r"(wgmma\.mma_async[^;]*), \S+, 1, 1;", r"\1, 0, 1, 1;", text)


def drop_barriers(text):
    return re.sub(r"\b(bar|barrier)\.sync\s[^;]*;", "", text)


def drop_waits(text):
    """Nothing waits for the asynchronous copies."""
    return re.sub(r"cp\.async\.wait_\w+[^;]*;", "", text)
