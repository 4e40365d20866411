import os
import threading
import tracemalloc
from contextlib import suppress

import pytest

from armalloc import TraceError
from armalloc.planning import plan, read_trace
from armalloc.planning._formats import csv_text

HEADER = "id,lower,upper,size\n"
CLEAN = HEADER + "a,0,3,4096\nb,3,9,16\n"


def rows(trace):
    columns = (trace.lower.tolist(), trace.upper.tolist(), trace.size.tolist())
    return list(zip(trace.ids, *columns, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", ",,\n"),
        'Buffers of "the 7,,,\n\n' + CLEAN + ",,,\n\n",
        " ID , Lower , UPPER , Size \n a , 0 , 3 , 4096 \n\n b , 3 , 9 , 16 \n",
        '"id","lower","upper","size"\n"a","0","3","4096"\n"b","3","9","16"\n',
        "size,upper,notes,lower,id\n4096,3,x,0,a\n16,9,,3,b\n",
        ",id,lower,upper,size,notes\n0,a,0,3,4096.0,x\n1,b,3,9,16.0\n",
        "Buffer ID,begin,end,size\na,0,2,4096\nb,3,8,16\n",
        "buffer,start,upper,size\na,0,3,4096\nb,3,9,16\n",
        "# " + CLEAN,
    ],
)
def test_every_way_of_saving_gives_the_same_trace(read_csv, text):
    assert rows(read_csv(text)) == [("a", 0, 3, 4096), ("b", 3, 9, 16)]


@pytest.mark.parametrize(
    "cell",
    ["1,234,000", "1.234.000", "1 234 000", "1\xa0234\xa0000,00", "1'234'000", "1.234000E+06"],
)
def test_numbers_with_one_meaning_are_read(read_csv, cell):
    assert read_csv(f'{HEADER}a,0,1,"{cell}"\n').size.tolist() == [1234000]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("1.234", "thousands or a fraction"),
        ("1,000", "thousands or a fraction"),
        ("1,5E+09", "rounded"),
        ("1e3", "rounded"),
        ("1.55E+01", "not a whole number"),
        ("1.5", "not a whole number"),
        ("1.234.0", "not a whole number"),
        ("4 KiB", "no unit"),
        ("\u00b2", "not a whole number"),
        ("", "empty"),
        ("9" * 19, "64 bits"),
        ("9" * 5000, "too long"),
        ("-4", "0 or more"),
    ],
    ids=lambda value: value[:20],
)
def test_a_doubtful_number_is_refused_by_line_and_id(read_csv, cell, cause):
    with pytest.raises(TraceError, match=f"trace.csv: line 5: buffer 'b': size is .*{cause}"):
        read_csv(f"title\nid;lower;upper;size\na;0;1;8\n\nb;0;1;{cell}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("a,0,3,4\n", "no header"),
        ("id,lower,upper,bytes\n", "line 1.*no column for size"),
        ("id,lower,upper,end,size\n", "'upper' and 'end' both give upper"),
        (CLEAN + "c,0,3,1,234\n", "line 4: buffer 'c'.*stray ','"),
        ("id,lower,upper,size,offset\na,0,1,4,\nc,0,3,1,234,\n", "line 3: buffer 'c'.*stray"),
        (CLEAN + "c,0,3\n", "line 4: buffer 'c'.*4 columns and this row 3"),
        (CLEAN + "a,0,3,4\n", "line 4: buffer 'a'.*twice"),
        (CLEAN + "c,5,5,4\n", "line 4: buffer 'c'.*upper"),
        ("id,start,end,size\nc,5,3,4\n", r"line 2.*end \+ 1"),
        (CLEAN + "Total,3,12,4112\n", "line 4: buffer 'Total'.*sum of the rows"),
        (HEADER + '"two\nlines",0,1,4\nc,0,x,4\n', "line 4: buffer 'c': upper is 'x'"),
        ('id,lower,upper,size,note\na,0,1,4,"open\nb,0,1,4,\n', "line 2.*quotes"),
        ("id,lower,upper,size,gaps\na,0,9,4,2..3\n", "line 2: buffer 'a': gaps"),
        (HEADER + "\x1b[2J,0,x,4\n", r"buffer '\\x1b\[2J'"),
        ((CLEAN + "café,0,1,4\n").encode("cp1252"), "line 4 is not UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        (CLEAN.encode("utf-16-le"), "CSV UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read_csv, content, message):
    with pytest.raises(TraceError, match=message):
        read_csv(content)


def test_a_bad_row_deep_in_a_file_has_its_own_line(read_csv):
    body = "".join(f"b{row},0,1,{'x' if row == 1500 else 4}\n" for row in range(2000))
    with pytest.raises(TraceError, match="line 1502: buffer 'b1500'"):
        read_csv(HEADER + body)


def test_optional_columns_and_their_empty_cells(read_csv):
    trace = read_csv("id,lower,upper,size,alignment,offset,hint\na,0,1,4,8,16,-5\nb,0,1,4,,,7\n")
    assert trace.alignment.tolist() == [8, 1]
    assert trace.fixed.tolist() == [16, -1]
    assert trace.hint.tolist() == [-1, 7]


def test_gaps_are_live_with_a_warning_and_no_proof(read_csv):
    with pytest.warns(UserWarning, match="gaps are treated as live"):
        trace = read_csv("id,lower,upper,size,gaps\na,0,9,4,2-4 5-7@0:2\nb,2,4,4,\n")
    assert (plan(trace).size, plan(trace).optimal) == (8, False)
    assert not read_csv("id,lower,upper,size,gaps\na,0,9,4,\n").has_gaps


def test_a_misspelt_column_is_not_ignored_in_silence(read_csv):
    with pytest.warns(UserWarning, match="'align' is ignored.*'alignment'"):
        read_csv("id,lower,upper,size,align\na,0,9,4,64\n")


@pytest.mark.parametrize("path", ["absent.csv", "absent.onnx", ".", "nul\0.csv", None, 3])
def test_a_path_that_cannot_be_read(path):
    with pytest.raises(TraceError, match=r"cannot be read|path"):
        read_trace(path)


@pytest.mark.parametrize(("name", "size"), [("big.csv", 1025 << 20), ("big.onnx", 2049 << 20)])
def test_a_file_past_the_limit_is_refused(tmp_path, name, size):
    with open(tmp_path / name, "wb") as sparse:
        sparse.truncate(size)
    with pytest.raises(TraceError, match="larger than the limit"):
        read_trace(tmp_path / name)


@pytest.fixture(params=["file", "pipe"])
def source(request, tmp_path):
    """Make a path from which these bytes can be read."""
    path, writers = tmp_path / "trace.csv", []

    def write(data):
        with suppress(BrokenPipeError):
            path.write_bytes(data)

    def make(data):
        if request.param == "pipe":
            os.mkfifo(path)
            writers.append(threading.Thread(target=write, args=(data,), daemon=True))
            writers[0].start()
        else:
            write(data)
        return path

    yield make
    for writer in writers:
        writer.join()


@pytest.mark.parametrize(
    ("start", "unit", "message"),
    [
        ("", b"x", "line 1 is longer"),
        ("", "\N{PACKAGE}".encode(), "line 1 is longer"),
        (CLEAN, b"1,", "line 4 is longer"),
        (CLEAN + '"', b"x" * 99 + b"\n", "line 4 is not CSV"),
        (CLEAN, b'"ab\n",', "row at line 4 is longer"),
        ("", "x".encode("utf-16-le"), "UTF-16"),
        (CLEAN, b"\xff", "line 4 is not UTF-8"),
        (CLEAN, b"\r", "more rows"),
    ],
    ids=["line", "wide characters", "columns", "cell", "row", "UTF-16", "binary", "rows"],
)
def test_a_huge_file_is_refused_without_being_held(source, monkeypatch, start, unit, message):
    monkeypatch.setattr(csv_text, "SPOOL_BYTES", 1 << 20)
    data = start.encode() + unit * ((24 << 20) // len(unit))
    path = source(data)
    tracemalloc.start()
    try:
        with pytest.raises(TraceError, match=message):
            read_trace(path)
        assert tracemalloc.get_traced_memory()[1] < len(data) * 2 // 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("excess", [0, 1])
def test_a_line_may_be_as_long_as_the_limit(source, monkeypatch, ending, excess):
    monkeypatch.setattr(csv_text, "SPOOL_BYTES", 1000)
    names = [letter * (100_000 - len(",0,1,4")) for letter in "\xe9b"] + ["c"]
    names[1] += "b" * excess
    rows = ["\ufeffid,lower,upper,size", *(f"{name},0,1,4" for name in names)]
    path = source(ending.join(rows).encode())
    if excess:
        with pytest.raises(TraceError, match="line 3 is longer than the limit of 100,000"):
            read_trace(path)
    else:
        assert list(read_trace(path).ids) == names


def test_a_pipe_is_held_to_the_limit_on_bytes(source, monkeypatch):
    monkeypatch.setattr(csv_text, "MAX_FILE_BYTES", len(CLEAN) - 1)
    with pytest.raises(TraceError, match="larger than the limit"):
        read_trace(source(CLEAN.encode()))


def test_limits_on_rows_and_lines(read_csv, monkeypatch):
    with pytest.raises(TraceError, match="line 2 is longer than the limit"):
        read_csv(HEADER + "," * 200_000)
    monkeypatch.setattr(csv_text, "MAX_BUFFERS", 2)
    assert len(read_csv(CLEAN)) == 2
    with pytest.raises(TraceError, match="more rows than the limit of 2"):
        read_csv(CLEAN + "c,0,1,4\n")
