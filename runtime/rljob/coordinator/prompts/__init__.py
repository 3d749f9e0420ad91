"""Which rows are drawn next: the ledger, the curriculum and the mix."""
