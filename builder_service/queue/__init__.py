"""The job queue, on DBOS: SQLite for one machine, PostgreSQL for a fleet."""
