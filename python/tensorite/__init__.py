"""Language models, lazy arrays and GGUF files, on the CPU and on GPUs."""

from ._arrays import arange, array, concatenate, eval, from_dlpack, full, ones, stack, where, zeros
from ._errors import Error, FileError, InvalidError, MalformedError, OutOfMemoryError, UnsupportedError
from ._files import Gguf, convert, load, save_gguf, save_safetensors
from ._model import Model, Options
from ._native import VERSION, Array, Tokenizer, attention, devices, from_bytes, plans_compiled, set_default_device
from ._replies import Piece, Reply, Stream, ToolCall, Usage
from ._transforms import compile, grad, value_and_grad
from ._tuning import Step, TuningOptions

__version__ = VERSION
__all__ = [
    "Array",
    "Error",
    "FileError",
    "Gguf",
    "InvalidError",
    "MalformedError",
    "Model",
    "Options",
    "OutOfMemoryError",
    "Piece",
    "Reply",
    "Step",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "TuningOptions",
    "UnsupportedError",
    "Usage",
    "arange",
    "array",
    "attention",
    "compile",
    "concatenate",
    "convert",
    "devices",
    "eval",
    "from_bytes",
    "from_dlpack",
    "full",
    "grad",
    "load",
    "ones",
    "plans_compiled",
    "save_gguf",
    "save_safetensors",
    "set_default_device",
    "stack",
    "value_and_grad",
    "where",
    "zeros",
]
