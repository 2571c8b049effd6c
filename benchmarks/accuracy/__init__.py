"""The accuracy suite: every task, for keras-sed and its peers. docs/accuracy.md has the method."""
