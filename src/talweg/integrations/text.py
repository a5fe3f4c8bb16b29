"""Reading the documents of a `--text` file."""

from talweg.tasks.documents import read_documents

__all__ = ["read_documents"]
