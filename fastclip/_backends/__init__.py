"""The interface (`batch.py`), its four implementations, and the choice between them."""
