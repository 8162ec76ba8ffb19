"""Files -> rows, through `read_rows`. The rest of the project uses only the names below."""

from evenstep.readers.columns import Column, Layout
from evenstep.readers.reading import Original, Reader, read_originals, read_rows, signature
from evenstep.readers.source import Row, Source, locate_row
from evenstep.readers.values import ClassName, NamedValues, as_label
