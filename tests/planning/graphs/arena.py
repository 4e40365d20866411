"""Random graphs, and a runtime that runs their plans on tags in a real arena."""

import random

import numpy as np

import armalloc as am


def random_graph(seed, most_steps=14):
    """A graph with every kind of step. Few sizes and recent reads make aliases common."""
    rng = random.Random(seed)
    sizes = {f"in{i}": rng.choice((8, 16, 16, 32)) for i in range(rng.randint(1, 3))}
    inputs, steps = list(sizes), []
    sizes["constant"] = 16
    for index in range(rng.randint(0, most_steps)):
        known = list(sizes)
        reads = [rng.choice(known[-rng.choice((1, 3, 99)) :]) for _ in range(rng.randint(1, 3))]
        writes = [f"v{index}.{i}" for i in range(rng.choice((0, 1, 1, 1, 1, 1, 2)))]
        sizes.update({name: rng.choice((0, 8, 16, 16, 16, 32, 64)) for name in writes})
        options = {
            "scratch": rng.choice((0, 0, 0, 8, [4, 24])),
            "state": rng.choice(([], [], [], [], ["s"], ["s", "t"])),
            "barrier": rng.random() < 0.03,
        }
        kind, source = rng.random(), sizes[reads[0]]
        if writes and kind < 0.25:
            start = rng.choice((0, 0, 0, source // 4, source // 2))
            sizes[writes[0]] = rng.choice((source - start, source - start, source // 2))
            options |= {"view": True, "view_offset": start}
        elif writes and kind < 0.75:
            sizes[writes[0]] = sizes[rng.choice(reads)]
            options["inplace"] = rng.choice((True, True, reads[:1]))
        steps.append(am.Step(f"step{index}", reads, writes, **options))

    def some(share):
        return [name for name in sizes if rng.random() < share]

    return am.Graph(
        sizes,
        steps,
        inputs,
        [*some(0.1), list(sizes)[-1]],
        rng.choice((1, 8, {name: rng.choice((1, 4, 8)) for name in some(0.5)})),
        readonly=some(0.08),
        external=["constant", *some(0.04)],
    )


def run(graph, steps, offsets, scratch_offsets, size):
    """Run `steps` with a tag of its own in each byte, and assert that every read finds its tags."""
    arena, tags = np.zeros(size, np.int64), {}
    fresh = iter(range(1 << 20, 1 << 62, 1 << 20))

    def memory(name):
        if name not in offsets:
            return tags[name].copy()
        assert offsets[name] % graph.alignment_of(name) == 0
        return arena[offsets[name] :][: graph.sizes[name]]

    def write(name, content=None):
        tags[name] = next(fresh) + np.arange(graph.sizes[name]) if content is None else content
        memory(name)[:] = tags[name]

    def read(names):
        for name in names:
            assert np.array_equal(memory(name), tags[name]), f"{name} was overwritten"

    for name in (*graph.external, *graph.inputs):
        write(name)
    for step, scratch in zip(steps, scratch_offsets, strict=True):
        read(step.reads)
        for name in step.writes:
            is_view = step.view and name == step.writes[0]
            part = slice(step.view_offset, step.view_offset + graph.sizes[name])
            write(name, tags[step.reads[0]][part] if is_view else None)
        areas = [arena[at:][:size] for at, size in zip(scratch, step.scratch_sizes, strict=True)]
        assert [len(area) for area in areas] == list(step.scratch_sizes)
        for number, area in enumerate(areas):
            area[:] = -1 - number
        assert all((area == -1 - number).all() for number, area in enumerate(areas))
        read(step.writes)
        replaced = {
            name
            for name in step.overwritable
            if name not in graph.readonly and np.array_equal(memory(name), tags[step.writes[0]])
        }
        read(set(step.reads) - replaced)
    read(graph.outputs)


def run_plan(plan):
    run(plan.graph, plan.steps, plan.offsets, plan.scratch_offsets, plan.size)
