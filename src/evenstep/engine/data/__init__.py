"""From rows to encoded examples, and from those to the global batch of each step."""
