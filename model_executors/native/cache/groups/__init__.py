"""The kinds of cache group. Each says which pages a request holds, and when it can reuse another's."""
