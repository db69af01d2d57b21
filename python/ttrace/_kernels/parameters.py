"""Finds the parameters that two kernels use, and which is which."""

from collections.abc import Iterable

from torch import Tensor

from ttrace._errors import error


def add_leaves(known: dict[str, Tensor], outputs: Iterable[Tensor], but: Iterable[Tensor]) -> None:
    """Adds those that only the autograd graph shows, as the parameters of a closure."""
    taken = set(map(id, (*known.values(), *but)))
    nodes, seen = [output.grad_fn for output in outputs], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, Tensor) and id(leaf) not in taken:
            known[f"<parameter {len(known)}, of shape {list(leaf.shape)}>"] = leaf


def pair(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Their parameters under our names: by identity, by name, and then by value."""
    tests = (
        lambda name, key: ours[name] is theirs[key],
        lambda name, key: name == key and not name.startswith("<"),
        lambda name, key: ours[name].equal(theirs[key].to(ours[name])),
    )
    paired, left = {}, list(theirs)
    for test in tests:
        for name in (name for name in ours if name not in paired):
            if (key := next((key for key in left if test(name, key)), None)) is not None:
                paired[name] = theirs[key]
                left.remove(key)
    if left and len(paired) < len(ours):
        lost = next(name for name in ours if name not in paired)
        raise error(
            "cannot pair the two kernels' parameters",
            f"the candidate has none with the name or the values of {lost}",
            advice="load the reference's weights into it; if it fuses or transposes them, pass "
            "backward=False, or compare the two with `ttrace check`",
        )
    return paired
