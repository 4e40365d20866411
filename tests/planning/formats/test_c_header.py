import subprocess

import pytest

import armalloc as am

NAMES = [
    *("a.b", "a_b", "a/b", "a_b_2", "A_B", "", "unnamed", "0", "_", "__x__", "int", "ARENA_SIZE"),
    *('*/ "\\', "??/", "a\nb", "%s", "日本", "語", "\x011", "x" * 300 + "1", "y" + "x" * 300 + "1"),
]
PROGRAM = r"""
#include <stdio.h>
#include "2 plan.h"
#include "2 plan.h"
#include "other.h"
static void show(const char *name, long long first, long long second) {
    for (; *name; name++) printf("%02x", (unsigned char)*name);
    printf(":%lld:%lld\n", first, second);
}
#define BUFFER(name, offset, size) show(name, offset, size);
#define STEP(name, index) show(name, index, -1);
int main(void) {
    show("", PLAN_2_PLAN_ARENA_SIZE, PLAN_2_PLAN_ARENA_ALIGNMENT);
    show("", PLAN_2_PLAN_BUFFER_COUNT, PLAN_2_PLAN_SIZE_a_b);
    PLAN_2_PLAN_BUFFERS(BUFFER)
    OTHER_BUFFERS(BUFFER)
    OTHER_STEPS(STEP)
    return 0;
}
"""


@pytest.mark.parametrize("compiler", ["cc -x c -std=c99", "c++ -x c++ -std=c++11"])
def test_a_program_gets_every_name_offset_and_size(tmp_path, compiler):
    sizes = [(1 << 33) + row for row in range(len(NAMES))]
    plan = am.plan(am.Trace([0] * len(NAMES), [1] * len(NAMES), sizes, 16, NAMES))
    plan.save(tmp_path / "2 plan.h")
    steps = [am.Step("relu", ["x"], ["y"], 4, inplace=True), am.Step("peek", ["x"])]
    other = am.plan_graph(am.Graph({"x": 8, "y": 8}, steps, ["x"], ["y"]), True, True)
    other.save(tmp_path / "other.h")
    (tmp_path / "main.c").write_text(PROGRAM)
    strict = ["-Wall", "-Wextra", "-pedantic-errors", "-Werror"]
    subprocess.run([*compiler.split(), *strict, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    lines = subprocess.check_output([tmp_path / "main"], text=True).splitlines()
    shown = [
        (bytes.fromhex(name).decode(), int(first), int(second))
        for name, first, second in (line.split(":") for line in lines)
    ]
    assert shown == [
        ("", plan.size, 16),
        ("", len(NAMES), sizes[NAMES.index("a_b")]),
        *zip(NAMES, plan.offsets.tolist(), sizes, strict=True),
        *[(name, other.offsets["x"], 8) for name in "xy"],
        ("relu scratch", other.scratch_offsets[1][0], 4),
        *[("peek", 1, -1), ("relu", 0, -1)],
    ]


def test_blobs_lie_end_to_end_and_an_empty_plan_compiles(tmp_path):
    am.plan_blobs(am.Trace([0, 0], [1, 1], [9, 4], [1, 8])).save(tmp_path / "blobs.h")
    assert "#define BLOBS_OFFSET_1 16\n" in (tmp_path / "blobs.h").read_text()
    am.plan_graph(am.Graph({}, [])).save(tmp_path / "empty.h")
    program = '#include "empty.h"\nint one = EMPTY_ARENA_ALIGNMENT EMPTY_BUFFERS(X);\n'
    command = ["cc", "-x", "c", "-std=c99", "-pedantic-errors", "-fsyntax-only", "-"]
    subprocess.run(command, input=program.encode(), cwd=tmp_path, check=True)
