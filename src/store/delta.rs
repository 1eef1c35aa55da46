use crate::tensor::Dtype;
use std::io;
pub fn encode(_: &[u8], _: &[u8], _: Dtype, _: usize, _: &mut Vec<u8>) -> io::Result<bool> {
    Ok(false)
}
pub fn decode(_: &[u8], _: &[u8], _: &mut [u8]) -> io::Result<()> {
    Err(super::codec::invalid())
}
