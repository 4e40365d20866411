import json
import re

import pytest

HEADER = "id,lower,upper,size,alignment,offset\n"


@pytest.mark.parametrize(
    ("text", "options", "code", "message"),
    [
        (HEADER + "a,0,3,4,1,0\nb,2,5,4,4,4\n", "", 0, "valid: 2 buffers in 8 bytes"),
        (HEADER + "a,0,3,4,1,0\nb,2,5,4,4,4\n", "--capacity 7", 1, "'b'.*capacity"),
        (HEADER + "a,0,3,4,1,0\nb,2,5,4,1,3\n", "", 1, "'a' and 'b' collide"),
        (HEADER + "a,0,3,4,8,4\n", "", 1, "alignment"),
        (HEADER + "a,0,3,4,1,-4\n", "", 1, "below 0"),
        ("id,lower,upper,size,blob,offset\na,0,3,4,0,0\nb,0,3,4,0,4\n", "", 1, "share blob 0"),
        ("id,lower,upper,size,gaps,offset\na,0,9,4,2-4,0\nb,2,4,4,,0\n", "", 1, "treated as live"),
        (HEADER + "a,0,3,4,1,\n", "", 2, "line 2: buffer 'a': it has no offset"),
        ("id,lower,upper,size\na,0,3,4\n", "", 2, "no offset column"),
    ],
)
def test_verdicts(armalloc, folder, text, options, code, message):
    (folder / "plan.csv").write_text(text)
    got, out, err = armalloc(f"validate plan.csv {options}")
    assert got == code
    assert re.search(message, err if code else out)
    if code < 2:
        assert json.loads(armalloc(f"validate plan.csv --json {options}")[1])["valid"] == (not code)
