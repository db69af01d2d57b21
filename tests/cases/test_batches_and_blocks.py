"""Correct jobs whose batches or blocks are unusual, each with a fault that must still show."""

import pytest

GRAPHS = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.node, self.edge, self.head = nn.Linear(8, 16), nn.Linear(32, 16), nn.Linear(16, 4)

        def forward(self, x, edges, graph):
            h = self.node(x)
            messages = self.edge(torch.cat([h[edges[0]], h[edges[1]]], 1)).tanh()
            h = h.index_add(0, edges[1], messages)
            return self.head(h.new_zeros(int(graph.max()) + 1, 16).index_add(0, graph, h))

    def collate(numbers):
        nodes, edges, graphs, first = [], [], [], 0
        for place, number in enumerate(numbers):
            count, random = 4 + number, torch.Generator().manual_seed(number)
            nodes.append(data(number, count, 8))
            offset = 0 if has("fault") and number == 3 else first
            edges.append(offset + torch.randint(count, (2, 5 + 3 * number), generator=random))
            graphs.append(torch.full((count,), place))
            first += count
        return torch.cat(nodes), torch.cat(edges, 1), torch.cat(graphs)

    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ttrace.trace(model, optimizer):
        for numbers in [[0, 1], [2, 3]] if CANDIDATE else [[0, 1, 2, 3]]:
            model(*collate(numbers)).square().sum().backward()
        optimizer.step()
"""

PART_OF_A_STEP = """
    import contextlib
    from torch.distributed.fsdp import fully_shard

    model = mlp()
    if RANKS > 1 and has("ddp"):
        model = nn.parallel.DistributedDataParallel(model)
    if RANKS > 1 and has("fsdp"):
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for block in range(2):
        syncs, wrapped = block == 1 and not has("never"), hasattr(model, "no_sync")
        if RANKS > 1 and has("fsdp"):
            model.set_requires_gradient_sync(syncs)
        with ttrace.trace(model, optimizer):
            with model.no_sync() if wrapped and not syncs else contextlib.nullcontext():
                model(data(block, 8, 64).chunk(RANKS)[RANK]).square().mean().backward()
            for p in model.parameters() if syncs and RANKS > 1 and has("by-hand") else ():
                if not has("fault"):
                    dist.all_reduce(p.grad.div_(RANKS))
            if block == 1:
                optimizer.step()
"""

TAKING_TURNS = """
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        with ttrace.trace(model, optimizer):
            optimizer.zero_grad()
            model(data(step, 8, 64)).square().mean().backward()
            if RANK == 0 or step == 0:
                optimizer.step()
            for p in model.parameters() if RANKS > 1 and not has("fault") else ():
                dist.broadcast(p.data, 0)
"""

LISTS = """
    class Model(nn.Linear):
        def forward(self, x, counts):
            y = super().forward(x)
            items = [row[i:] for row, count in zip(y, counts) for i in range(count)]
            return items[::-1] if has("fault") else items

    model, counts = Model(8, 8), [1, 1, 1, 1] if has("dealt") else [2, 1, 3, 1]
    parts = [[0, 2], [1, 3]] if has("dealt") else [[0, 1], [2, 3]]
    with ttrace.trace(model):
        for rows in parts if CANDIDATE else [[0, 1, 2, 3]]:
            items = model(data(0, 4, 6, 8)[rows], [counts[row] for row in rows])
            sum(item.square().sum() for item in items).backward()
"""


def test_graphs_whose_nodes_are_concatenated_and_renumbered(job):
    result = job(GRAPHS).compare()
    assert result.status == 0, result.text
    assert {skip["tensor"] for skip in result.report["coverage"]["skipped"]} == {
        "<model>:input(edges)",
        "<model>:input(graph)",
    }
    assert job(GRAPHS).compare("fault").status == 1


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "by-hand"])
def test_a_block_that_ends_before_the_gradients_are_reduced(job, kind):
    result = job(PART_OF_A_STEP).compare(kind, ranks=2)
    assert result.status == 0, result.text


def test_the_reduction_must_still_come_before_the_optimizer(job):
    blocks = job(PART_OF_A_STEP)
    for flags in ("by-hand fault", "ddp never"):
        blocks.compare(flags, ranks=2).blames("0", "gradients", "missing-reduction")
    unfinished = blocks.compare("by-hand", ranks=2, steps="0:1")
    assert unfinished.status == 2 and "before the gradients are reduced" in unfinished.text
    declared = blocks.compare("ddp", ranks=2, steps="0:1")
    assert declared.status == 0 and "their sum over the ranks" in declared.text, declared.text


def test_a_rank_that_steps_once_and_then_only_receives_its_weights(job):
    result = job(TAKING_TURNS).compare(ranks=2)
    assert result.status == 0, result.text
    job(TAKING_TURNS).compare("fault", ranks=2).blames("0", "optimizer")


@pytest.mark.parametrize("both", ["", "dealt"])
def test_a_list_that_grows_with_the_batch(job, both):
    result = job(LISTS).compare(both=both)
    assert result.status == 0 and not result.report["coverage"]["skipped"], result.text
    assert "only the candidate" not in result.text
    assert job(LISTS).compare("fault", both=both).status != 0


MEAN_OF_MEANS = """
class Model(nn.Linear):
    def forward(self, x, kept):
        return super().forward(x)[kept].square().mean()

model = Model(64, 64)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(2):
    x = data(step, 8, 64) * torch.arange(1, 9)[:, None]
    with ttrace.trace(model, optimizer):
        model(x.chunk(RANKS)[RANK], (torch.arange(8) > 2).chunk(RANKS)[RANK]).backward()
        optimizer.step()
"""


def test_the_losses_of_different_samples_are_no_replicas(job):
    result = job(MEAN_OF_MEANS).compare(ranks=2)
    result.blames("", "forward", "unexplained")
    assert "replicas" not in result.text, result.text
