#!/usr/bin/env bash
# Installs the project as a user does, outside the checkout, and runs the doctor and the demo.
#
#   .ci/check_install.sh         from a wheel that plain pip builds, under build isolation
#   .ci/check_install.sh --git   from the git URL of this checkout (its last commit)
#
# CUDA kernels are required if nvcc is on the PATH. The new environment borrows torch and the other
# dependencies from the current one (or $PYTHON's), which saves downloading them again.
set -euo pipefail

case "$*" in
  "" | --git) ;;
  *) echo "usage: $0 [--git]" >&2; exit 2 ;;
esac
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH SPATIALVAR_CUDA TRITON_INTERPRET

"$python" -m venv "$work/env"
pip=("$work/env/bin/python" -m pip --quiet --disable-pip-version-check)
if [[ $* == --git ]]; then
  "${pip[@]}" install --no-deps --no-cache-dir "git+file://$root@$(git -C "$root" rev-parse HEAD)"
else
  # A copy, so that nothing built earlier in the checkout can end up in the wheel.
  mkdir "$work/source"
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --ignore-failed-read -T - -cf - | tar -C "$work/source" -xf -
  "${pip[@]}" wheel --no-deps --wheel-dir "$work/wheels" "$work/source"
  rm -rf "$work/source"
  "${pip[@]}" install --no-deps "$work"/wheels/*.whl
fi
echo "Built and installed in $SECONDS s."

site='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$site" >"$("$work/env/bin/python" -c "$site")/borrowed.pth"

cd "$work"
env/bin/spatialvar doctor | tee doctor.txt
expect() { grep -q -- "$1" doctor.txt || { echo "The doctor did not say: $1" >&2; exit 1; }; }
expect "$(basename "$work")/env/"
expect "^CPU kernels *built"
if command -v nvcc >/dev/null; then expect "^CUDA kernels *built"; fi
expect "checks passed"
env/bin/spatialvar demo --out demo.png
test -s demo.png
echo "The install check passed in $SECONDS s."
