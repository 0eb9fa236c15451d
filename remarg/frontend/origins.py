"""How a site came to be declared, which numpyro's messages do not say.

The calls that are under way when a message arrives do say it, whatever the site is named.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpyro
from numpyro import handlers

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
        Where the model declares the site.
    """

    replacing: tuple[dict[str, Any], ...]
    conditioned: bool
    line: tuple[str, int] | None


def origin(msg: dict[str, Any]) -> Origin:
    """Return the origin of the message that is being processed."""
    replacing, conditioned, line = [], None, None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _REPARAM:
            replacing.append(frame.f_locals["msg"])
        elif frame.f_code is _SAMPLE:
            if conditioned is None:
                conditioned = msg["value"] is not frame.f_locals["obs"]
            if frame.f_back is not None:
                line = (frame.f_back.f_code.co_filename, frame.f_back.f_lasti)
        frame = frame.f_back
    return Origin(tuple(replacing), bool(conditioned), line)
