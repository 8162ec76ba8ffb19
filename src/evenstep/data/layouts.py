"""The columns of the built-in tasks. Of a task's layouts, the first that fits a file is used."""

from evenstep.data.columns import Column, Layout

_TEXT_NAMES = (
    "text",
    "sentence",
    "review",
    "content",
    "comment",
    "comment_text",
    "tweet",
    "body",
    "document",
)
_LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment", "intent", "score", "rating")
_TEXT = Column("text", _TEXT_NAMES, flag="text_column")
_LABEL = Column(
    "label", (*_LABEL_NAMES, "gold_label", "is_duplicate", "quality"), "label", "label_column", is_label=True
)


def _text(*names: str) -> Column:
    return Column("text", names, flag="text_column")


def _target(*names: str) -> Column:
    return Column("label", names, flag="label_column", is_label=True)


CLASSIFICATION: tuple[Layout, ...] = (
    # These have no flags, so that --text_column alone means one text.
    *(
        (Column("text", (first,)), Column("text_pair", (second,)), _LABEL)
        for first, second in [
            ("sentence1", "sentence2"),
            ("sentence_1", "sentence_2"),
            ("sentence_a", "sentence_b"),
            ("premise", "hypothesis"),
            ("question1", "question2"),
            ("question", "sentence"),
            ("question", "passage"),
            ("text1", "text2"),
            ("text_1", "text_2"),
            ("text_a", "text_b"),
            ("#1 String", "#2 String"),
        ]
    ),
    (_TEXT, Column("text_pair", flag="text_pair_column", optional=True), _LABEL),
)

DOCUMENTS: tuple[Layout, ...] = ((_TEXT,),)

TEXT_PAIRS: tuple[Layout, ...] = (
    (_text("source", "src", "source_text"), _target("target", "tgt", "trg", "target_text")),
    (
        _text("input", "inputs", "input_text"),
        _target("output", "target", "targets", "output_text", "target_text"),
    ),
    (
        _text("text", "article", "document", "dialogue"),
        _target("label", "summary", "highlights", "abstract", "target"),
    ),
    (_text("prompt", "question"), _target("completion", "response", "answer")),
)

TAGGED_WORDS: tuple[Layout, ...] = (
    (
        Column("text", ("tokens", "words", "text"), "words", "text_column"),
        Column(
            "label", ("ner_tags", "tags", "labels", "label", "ner"), "tags", "label_column", is_label=True
        ),
    ),
)

CHATS: tuple[Layout, ...] = (
    (Column("messages", ("messages", "conversations", "conversation"), "messages", "text_column"),),
    (
        _text("instruction"),
        Column("input", ("input", "context", "instances.input"), flag="text_pair_column", optional=True),
        _target("output", "response", "instances.output"),
    ),
    (
        _text("prompt", "question", "input", "text"),
        _target("completion", "response", "answer", "output", "label"),
    ),
)

IMAGES: tuple[Layout, ...] = (
    (
        Column(
            "image", ("image", "img", "image_path", "file_name", "filename", "path"), "image", "image_column"
        ),
        _LABEL,
    ),
)
