//! Where the suite keeps its buffers, so that the same cases run on the host and on a device.

use nccl_stub::{Allocate, BufferMut, Communicator, DataType, RawBuffer, RawBufferMut};

pub trait Memory: Sync {
    type Bytes: BufferMut<Element = u8> + Allocate<Owned = Self::Bytes> + Send + Sync + 'static;

    fn upload(&self, bytes: &[u8]) -> Self::Bytes;
    /// Reads a buffer in the order of its stream.
    fn download(&self, buffer: &Self::Bytes) -> Vec<u8>;
    fn raw<'a>(&self, buffer: &'a Self::Bytes, data_type: DataType) -> RawBuffer<'a>;
    fn raw_mut<'a>(&self, buffer: &'a mut Self::Bytes, data_type: DataType) -> RawBufferMut<'a>;

    /// A result, once the communicator vouches for it.
    fn result(&self, comm: &Communicator, buffer: &Self::Bytes) -> Vec<u8> {
        comm.synchronize().unwrap();
        self.download(buffer)
    }
}

pub struct Host;

impl Memory for Host {
    type Bytes = Vec<u8>;

    fn upload(&self, bytes: &[u8]) -> Vec<u8> {
        bytes.to_vec()
    }

    fn download(&self, buffer: &Vec<u8>) -> Vec<u8> {
        buffer.clone()
    }

    fn raw<'a>(&self, buffer: &'a Vec<u8>, data_type: DataType) -> RawBuffer<'a> {
        RawBuffer::new(data_type, buffer).unwrap()
    }

    fn raw_mut<'a>(&self, buffer: &'a mut Vec<u8>, data_type: DataType) -> RawBufferMut<'a> {
        RawBufferMut::new(data_type, buffer).unwrap()
    }
}
