//! The size of one operation.

/// The first two columns of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationSize {
    pub bytes: usize,
    pub count: usize,
}
