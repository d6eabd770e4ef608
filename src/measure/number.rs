//! Conversions between buffer elements and numbers. An element is passed as its bits, in the low
//! end of a `u64`.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::record::DataType;

/// The element nearest to `value`.
pub fn encode(datatype: DataType, value: f64) -> u64 {
    match datatype {
        DataType::Half => f16::from_f64(value).to_bits().into(),
        DataType::Bfloat16 => bf16::from_f64(value).to_bits().into(),
        DataType::F8e4m3 => F8E4M3::from_f64(value).to_bits().into(),
        DataType::F8e5m2 => F8E5M2::from_f64(value).to_bits().into(),
        DataType::Float => (value as f32).to_bits().into(),
        DataType::Double => value.to_bits(),
        _ => value as i64 as u64 & (u64::MAX >> unused_bits(datatype)),
    }
}

/// An element as it lies in memory. Hosts and GPUs are all little-endian.
pub fn from_bytes(element: &[u8]) -> u64 {
    element
        .iter()
        .rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// This is exact, except for 64-bit integers.
pub fn decode(datatype: DataType, bits: u64) -> f64 {
    match datatype {
        DataType::Half => f16::from_bits(bits as u16).to_f64(),
        DataType::Bfloat16 => bf16::from_bits(bits as u16).to_f64(),
        DataType::F8e4m3 => F8E4M3::from_bits(bits as u8).to_f64(),
        DataType::F8e5m2 => F8E5M2::from_bits(bits as u8).to_f64(),
        DataType::Float => f32::from_bits(bits as u32).into(),
        DataType::Double => f64::from_bits(bits),
        _ => integer(datatype, bits) as f64,
    }
}

pub fn integer(datatype: DataType, bits: u64) -> i128 {
    let unused = unused_bits(datatype);
    match datatype.is_signed() {
        true => ((bits << unused) as i64 >> unused).into(),
        false => bits.into(),
    }
}

/// The value and its bits, like `-3 (0xfd)`.
pub fn describe(datatype: DataType, bits: u64) -> String {
    let value = match datatype.mantissa_bits() {
        Some(_) => format!("{:?}", decode(datatype, bits)),
        None => integer(datatype, bits).to_string(),
    };
    format!(
        "{value} (0x{bits:0digits$x})",
        digits = 2 * datatype.width()
    )
}

fn unused_bits(datatype: DataType) -> usize {
    64 - 8 * datatype.width()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_shown_as_value_and_bits() {
        assert_eq!(describe(DataType::Int8, 0xfd), "-3 (0xfd)");
        assert_eq!(describe(DataType::Uint8, 0xfd), "253 (0xfd)");
        assert_eq!(describe(DataType::Half, 0x3e00), "1.5 (0x3e00)");
        assert_eq!(describe(DataType::F8e4m3, 0x01), "0.001953125 (0x01)");
        assert_eq!(encode(DataType::Int8, -3.0), 0xfd);
    }
}
