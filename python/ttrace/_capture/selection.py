"""Which modules to capture, and how."""

from collections.abc import Sequence
from typing import Any

from ttrace._capture.model import Submodule
from ttrace._errors import error
from ttrace._native import capture


def _patterns(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


class Selection:
    """The `include`, `exclude`, `level` and `sketch` arguments of `trace`."""

    def __init__(
        self,
        include: str | Sequence[str],
        exclude: str | Sequence[str],
        level: str,
        *,
        sketch: bool = False,
    ) -> None:
        if level not in ("modules", "layers"):
            raise error(f"{level!r} is no level of capture", advice='use "modules" or "layers"')
        self._include = _patterns(include)
        self._exclude = _patterns(exclude)
        self._level = level
        self._sketch = sketch

    def apply_to(self, run: Any) -> None:
        """The script's wish for sketches counts unless the launcher needs whole tensors."""
        if self._sketch and run.sketching != capture.Sketching.never:
            run.sketching = capture.Sketching.always

    def has(self, name: str) -> bool:
        """Whether the patterns admit a module or parameter."""
        if self._exclude and any(capture.covers(pattern, name) for pattern in self._exclude):
            return False
        return not self._include or any(capture.covers(pattern, name) for pattern in self._include)

    def has_calls(self, submodule: Submodule) -> bool:
        """The root's calls are always captured, because its inputs identify the samples."""
        too_deep = self._level == "layers" and submodule.inside_layer
        return not submodule.name or (self.has(submodule.name) and not too_deep)

    def facts(self, names: Sequence[str]) -> dict[str, str]:
        """For the trace's header. Only all ranks together know whether a pattern went unused."""
        patterns = {"include": self._include, "exclude": self._exclude}
        facts = {
            f"{kind}:{pattern}": str(sum(capture.covers(pattern, name) for name in names))
            for kind, listed in patterns.items()
            for pattern in listed
        }
        return facts | {"level": self._level} | ({"asks_for_sketches": "1"} if self._sketch else {})
