"""Files -> rows, through `read_rows`. The rest of the project uses only the names below."""

from evenstep.lib.readers.columns import Column, Layout
from evenstep.lib.readers.files import files_named
from evenstep.lib.readers.label_cells import by_class_key, class_key
from evenstep.lib.readers.number_formats import read_number
from evenstep.lib.readers.reading import Original, Reader, read_originals, read_rows, signature
from evenstep.lib.readers.source import Row, Source, locate_row
from evenstep.lib.readers.values import (
    BadValue,
    ClassName,
    Line,
    NamedValues,
    as_text,
    is_empty,
    is_number,
    spelled_list,
)
