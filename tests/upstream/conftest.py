from pathlib import Path


def pytest_collection_modifyitems(items):
    """These files are the slowest. At the end, one of them would run alone while the other core idles."""
    items.sort(key=lambda item: item.path.parent != Path(__file__).parent)
