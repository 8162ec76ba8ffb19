"""Files -> rows, through `read_rows`. The rest of the project uses only the names below."""

from evenstep.readers.columns import Column, Layout
from evenstep.readers.files import files_named
from evenstep.readers.label_cells import by_class_key, class_key
from evenstep.readers.number_formats import read_number
from evenstep.readers.reading import Original, Reader, read_originals, read_rows, signature
from evenstep.readers.source import Row, Source, locate_row
from evenstep.readers.values import (
    BadValue,
    ClassName,
    Line,
    NamedValues,
    as_text,
    is_empty,
    is_number,
    spelled_list,
)
