"""Loading a bundle of TLS certificates only when a connection needs it.

An agent builds an SDK client in each episode, and each client parses the system's certificates,
though the endpoint is plain HTTP. At 40 ms each, that was four fifths of a simple agent's CPU time.
"""

import functools
import ssl
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

_BUNDLE_BYTES = 100_000
_NEED_CERTIFICATES = ("wrap_socket", "wrap_bio", "get_ca_certs", "cert_store_stats")


def defer_certificates() -> None:
    """Change `ssl.SSLContext` for this process. Each context trusts what it would have before."""
    load, lock = ssl.SSLContext.load_verify_locations, threading.Lock()
    deferred = WeakKeyDictionary[ssl.SSLContext, list[Path]]()

    def defer(
        context: ssl.SSLContext, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        if not _is_lasting_bundle(cafile):
            return load(context, cafile, capath, cadata)
        with lock:
            deferred.setdefault(context, []).append(Path(cafile).absolute())
        return load(context, None, capath, cadata) if capath or cadata else None

    def loading_first(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(context: ssl.SSLContext, *args: Any, **kwargs: Any) -> Any:
            with lock:
                for bundle in deferred.pop(context, ()):
                    load(context, bundle)
            return method(context, *args, **kwargs)

        return wrapper

    methods = {name: loading_first(getattr(ssl.SSLContext, name)) for name in _NEED_CERTIFICATES}
    for name, method in (methods | {"load_verify_locations": defer}).items():
        setattr(ssl.SSLContext, name, method)


def _is_lasting_bundle(cafile: Any) -> bool:
    """A small file loads quickly, and a temporary one may be gone by the time it is needed."""
    if not (isinstance(cafile, str | Path) and (path := Path(cafile)).is_file()):
        return False
    return path.stat().st_size > _BUNDLE_BYTES and not path.is_relative_to(tempfile.gettempdir())
