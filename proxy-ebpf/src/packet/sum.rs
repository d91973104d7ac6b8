//! Computing checksums from scratch, for the few packets that are made here.

use proxy_common::checksum::Sum;
use proxy_common::net::Ip;

use crate::sys::skb::Skb;

/// A piece of a packet, copied out.
pub type Chunk = [u32; 32];
pub const CHUNK_LEN: u32 = size_of::<Chunk>() as u32;

/// Enough for the longest IP packet.
const MOST_CHUNKS: u32 = (1 << 16) / CHUNK_LEN;

#[inline(always)]
pub fn pseudo_header(source: Ip, destination: Ip, protocol: u8, len: u32) -> Sum {
    Sum::default()
        .with_ip(source)
        .with_ip(destination)
        .with(u32::from(protocol).to_be())
        .with(len.to_be())
}

subprogram!(
    /// The sum of the packet from `start` to `end`, not yet folded.
    pub fn sum_bytes(skb: Skb, chunk: &mut Chunk, start: u32, end: u32) -> Option<u32> {
        let mut sum = 0_u32;
        for index in 0..MOST_CHUNKS {
            let at = start + index * CHUNK_LEN;
            if at >= end {
                break;
            }
            sum += sum_chunk(skb, chunk, at, end)?;
        }
        Some(sum)
    }
);

subprogram!(
    /// The folded sum of up to one chunk.
    pub fn sum_chunk(skb: Skb, chunk: &mut Chunk, start: u32, end: u32) -> Option<u32> {
        *chunk = [0; _];
        skb.load_into(start, chunk, end.wrapping_sub(start).min(CHUNK_LEN))?;
        Some(
            chunk
                .iter()
                .fold(Sum::default(), |sum, word| sum.with(*word))
                .folded()
                .into(),
        )
    }
);
