"""Dense, sparse and Krylov solves, and the vector operations of an array library."""
