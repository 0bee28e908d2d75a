"""The native side that the ops share, and how they meet PyTorch's dispatcher."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import Session, TorchHost

host = TorchHost()


def session() -> Session:
    """The session that the ops use. The first call or op opens it, with the environment's settings."""
    return host.session()


def set_session(session: Session) -> None:
    """Makes the ops use this session from now on."""
    host.set_session(session)


def set_constraints(*, max_sms: int = 0, batch_invariant: bool = False) -> None:
    """Makes every op keep to these from now on, in all threads. With no arguments, it lifts them."""
    host.set_constraints(max_sms, batch_invariant)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether a call on them is a bare launch: nothing traces, autocasts or differentiates it."""
    return not is_dynamo_compiling() and host.is_eager(tensors)
