//! The serialized events of one unit, before a container or a codec wraps them.

#[derive(Default)]
pub struct Block {
    /// It is random for each file, and separates the blocks of a container.
    pub marker: [u8; 16],
    /// The file's header must precede it.
    pub first: bool,
    pub count: u64,
    pub data: Vec<u8>,
    /// The columns that a compressed SequenceFile keeps apart from its values.
    pub keys: Vec<u8>,
    pub lengths: Vec<u8>,
}
