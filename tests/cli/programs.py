"""What the tests of `armalloc run` share."""

import re

RUN = ["-m", "armalloc", "run"]
MIB = 1 << 20


def figure(name, report):
    return int(re.search(rf"^{name} +([\d,]+) bytes", report, re.MULTILINE)[1].replace(",", ""))


def peak_in(report):
    """Each line's whole MiB, where it has any. NumPy also makes arrays of scalar operands."""
    rows = re.findall(
        r"^ +([\d,]+) bytes +[\d,]+ (?:array|buffer)s? +(\S+(?: \(workers\))?)", report, re.M
    )
    rows = [(name, int(size.replace(",", "")) // MIB) for size, name in rows]
    return [row for row in rows if row[1]]
