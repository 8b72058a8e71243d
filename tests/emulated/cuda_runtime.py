"""The Python side of ``runtime.cpp``: the real C++ launchers, whose launches go to a ``Gpu``."""

import ctypes
import functools
import importlib.util

import cuda_build
import ptx


class Launch(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("opted_in", ctypes.c_int),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
    ]


_Handler = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(Launch))


@functools.cache
def module_of(source, arch):
    return ptx.Module(cuda_build.ptx_of(source, arch))


@functools.cache
def sources_by_entry():
    """The file that defines each compiled kernel."""
    modules = {source: module_of(source, cuda_build.DEFAULT_ARCH) for source in cuda_build.SOURCES}
    return {entry: source for source, module in modules.items() for entry in module.entries}


def exports(gpu):
    """What ``_C.targets["cuda"]`` holds, launching on ``gpu``."""
    _, functions = _load(gpu.arch)
    return {name: functools.partial(_call, gpu, each) for name, each in functions.items()}


@functools.cache
def _load(arch):
    path = cuda_build.library(arch)
    spec = importlib.util.spec_from_file_location(f"sm_{arch}._C", path)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return ctypes.CDLL(str(path)), extension.targets["cuda"]


def _call(gpu, function, *arguments):
    raised = []

    @_Handler
    def handle(launch):
        try:
            _launch(gpu, launch.contents)
        except BaseException as error:  # it cannot pass through the launcher's frames
            raised.append(error)
        return not raised

    library, _ = _load(gpu.arch)
    library.set_launch_handler(handle)
    try:
        return function(*arguments)
    finally:
        if raised:
            raise raised[0] from None


def _launch(gpu, launch):
    name = launch.name.decode()
    kernel = gpu.load(module_of(sources_by_entry()[name], gpu.arch), name)
    opted_in = None if launch.opted_in < 0 else launch.opted_in
    configuration = ptx.Configuration(
        tuple(launch.grid), tuple(launch.block), launch.shared_bytes, opted_in
    )
    arguments = [
        ctypes.string_at(launch.arguments[index], parameter.size)
        for index, parameter in enumerate(kernel.parameters)
    ]
    gpu.launch(kernel, configuration, arguments)
