//! Stream ordering derived from declared accesses.
