"""Labels from a table's column."""

import pytest

import ppa
from table_files import read, write


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["cat", "Cat"], "both 'Cat' and 'cat'"),
        (["0", "1", "NA"], "'NA' among numbers"),
        (["1", "01"], "both '01' and '1'"),
        (["0.5", "1"], "fractions"),
        (["1", ""], 'row 2 has no "label"'),
    ],
)
def test_labels_that_are_in_doubt_are_refused(cells, message):
    path = write("t.csv", "text,label\n" + "".join(f"a,{cell}\n" for cell in cells))
    with pytest.raises(ppa.InputError, match=message):
        read(path, labels="label")
