"""How a site came to be declared, which numpyro's messages do not say.

The calls that are under way when a message arrives do say it, whatever the site is named. So
`origin` takes the message that is being processed, and reads Python's call stack.
"""

import inspect
from dataclasses import dataclass
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import numpyro
from numpyro import handlers

Message = dict[str, Any]  # what numpyro passes to its handlers about one site

_SAMPLE = numpyro.sample.__code__
_REPARAM = handlers.reparam.process_message.__code__


@dataclass(frozen=True)
class Origin:
    """The calls behind one message.

    Attributes
    ----------
    replacing
        The messages of the sites for which `reparam` is making this one.
    conditioned
        Whether a handler, and not the model's own `obs`, gave the site its value.
    line
        The file and the instruction at which the model declares the site.
    """

    replacing: tuple[Message, ...]
    conditioned: bool
    line: tuple[str, int] | None


def _calls(code: CodeType) -> list[FrameType]:
    """Return the calls of a function that are under way, the innermost first."""
    return [frame for frame, _ in walk_stack(inspect.currentframe()) if frame.f_code is code]


def origin(msg: Message) -> Origin:
    """Return the origin of the message that is being processed."""
    replacing, samples = tuple(call.f_locals["msg"] for call in _calls(_REPARAM)), _calls(_SAMPLE)
    if not samples or (caller := samples[-1].f_back) is None:
        return Origin(replacing, False, None)
    conditioned = msg["value"] is not samples[0].f_locals["obs"]
    return Origin(replacing, conditioned, (caller.f_code.co_filename, caller.f_lasti))
