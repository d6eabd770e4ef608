//! The reductions that NCCL has and MPI lacks: floats narrower than 32 bits, `avg` and `mulsum`.

use std::ffi::{c_int, c_void};
use std::slice;
use std::sync::OnceLock;

use bytemuck::{Pod, cast_slice_mut};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use mpi::ffi::{MPI_Datatype, MPI_User_function};

use crate::measure::number::{decode, encode};
use crate::record::{DataType, Op};

/// The reduction for a type that MPI lacks.
pub fn user_function(datatype: DataType, op: Op) -> MPI_User_function {
    fn for_type<const TYPE: usize>(op: Op) -> MPI_User_function {
        Some(match op {
            Op::Sum | Op::Avg | Op::Mulsum => reduce::<TYPE, { Op::Sum as usize }>,
            Op::Prod => reduce::<TYPE, { Op::Prod as usize }>,
            Op::Max => reduce::<TYPE, { Op::Max as usize }>,
            Op::Min => reduce::<TYPE, { Op::Min as usize }>,
        })
    }
    match datatype {
        DataType::Half => for_type::<{ DataType::Half as usize }>(op),
        DataType::Bfloat16 => for_type::<{ DataType::Bfloat16 as usize }>(op),
        DataType::F8e4m3 => for_type::<{ DataType::F8e4m3 as usize }>(op),
        DataType::F8e5m2 => for_type::<{ DataType::F8e5m2 as usize }>(op),
        _ => None,
    }
}

/// MPI's callback takes no context argument, so the type and the op are const parameters.
unsafe extern "C" fn reduce<const TYPE: usize, const OP: usize>(
    input: *mut c_void,
    total: *mut c_void,
    count: *mut c_int,
    _: *mut MPI_Datatype,
) {
    let (datatype, op) = (DataType::ALL[TYPE], Op::ALL[OP]);
    // SAFETY: MPI passes a count, and two separate, aligned arrays of that many elements.
    let (input, total) = unsafe {
        let bytes = *count as usize * datatype.width();
        if bytes == 0 {
            return;
        }
        let input = slice::from_raw_parts(input.cast::<u8>(), bytes);
        (input, slice::from_raw_parts_mut(total.cast::<u8>(), bytes))
    };
    if datatype.is_fp8() {
        let table = fp8_table(datatype, op);
        for (total, &input) in total.iter_mut().zip(input) {
            *total = table[usize::from(input)][usize::from(*total)];
        }
        return;
    }
    let mut inputs = bytemuck::cast_slice::<u8, u16>(input).chunks(BLOCK);
    let mut terms = [0f32; BLOCK];
    through_f32(datatype, total, |totals| {
        let terms = &mut terms[..totals.len()];
        widen(datatype, inputs.next().unwrap_or_default(), terms);
        for (total, &term) in totals.iter_mut().zip(&*terms) {
            *total = apply(op, term, *total);
        }
    });
}

#[inline(always)]
fn apply(op: Op, a: f32, b: f32) -> f32 {
    match op {
        Op::Prod => a * b,
        Op::Max => a.max(b),
        Op::Min => a.min(b),
        _ => a + b,
    }
}

/// A lookup table with the result for every pair of FP8 operands.
fn fp8_table(datatype: DataType, op: Op) -> &'static [[u8; 256]] {
    static TABLES: [[OnceLock<Vec<[u8; 256]>>; 4]; 2] =
        [const { [const { OnceLock::new() }; 4] }; 2];
    TABLES[usize::from(datatype == DataType::F8e5m2)][op as usize].get_or_init(|| {
        let value = |bits: usize| decode(datatype, bits as u64) as f32;
        let result = |a, b| encode(datatype, apply(op, value(a), value(b)).into()) as u8;
        (0..256)
            .map(|a| std::array::from_fn(|b| result(a, b)))
            .collect()
    })
}

const BLOCK: usize = 256;

fn widen(datatype: DataType, bits: &[u16], values: &mut [f32]) {
    match datatype {
        DataType::Half => bits.reinterpret_cast::<f16>().convert_to_f32_slice(values),
        _ => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(values),
    }
}

/// Apply `change` to 16-bit floats one block at a time, because converting a slice is vectorised.
#[inline(always)]
fn through_f32(datatype: DataType, bytes: &mut [u8], mut change: impl FnMut(&mut [f32])) {
    let mut values = [0f32; BLOCK];
    for bits in cast_slice_mut::<u8, u16>(bytes).chunks_mut(BLOCK) {
        let values = &mut values[..bits.len()];
        widen(datatype, bits, values);
        change(values);
        match datatype {
            DataType::Half => bits
                .reinterpret_cast_mut::<f16>()
                .convert_from_f32_slice(values),
            _ => bits
                .reinterpret_cast_mut::<bf16>()
                .convert_from_f32_slice(values),
        }
    }
}

fn each<T: Pod>(bytes: &mut [u8], change: impl Fn(T) -> T) {
    for element in cast_slice_mut(bytes) {
        *element = change(*element);
    }
}

fn divide_floats(datatype: DataType, bytes: &mut [u8], divisor: f32) {
    match datatype {
        DataType::Double => each(bytes, |x: f64| x / f64::from(divisor)),
        DataType::Float => each(bytes, |x: f32| x / divisor),
        DataType::Half | DataType::Bfloat16 => through_f32(datatype, bytes, |values| {
            values.iter_mut().for_each(|x| *x /= divisor);
        }),
        _ => divide_bytes(datatype, bytes, divisor),
    }
}

/// This works for any 8-bit type. Each quotient is computed once, when it is first needed.
fn divide_bytes(datatype: DataType, bytes: &mut [u8], divisor: f32) {
    let mut quotients = [None; 256];
    for byte in bytes {
        let quotient = || {
            encode(
                datatype,
                decode(datatype, (*byte).into()) / f64::from(divisor),
            ) as u8
        };
        *byte = *quotients[usize::from(*byte)].get_or_insert_with(quotient);
    }
}

pub fn double(datatype: DataType, bytes: &mut [u8]) {
    match (datatype.mantissa_bits(), datatype.width()) {
        (Some(_), _) => divide_floats(datatype, bytes, 0.5),
        (None, 1) => each(bytes, |x: u8| x << 1),
        (None, 4) => each(bytes, |x: u32| x << 1),
        (None, _) => each(bytes, |x: u64| x << 1),
    }
}

/// Integers round towards zero, as in NCCL.
pub fn divide(datatype: DataType, bytes: &mut [u8], ranks: usize) {
    match datatype {
        DataType::Int8 | DataType::Uint8 => divide_bytes(datatype, bytes, ranks as f32),
        DataType::Int32 => each(bytes, |x: i32| x / ranks as i32),
        DataType::Uint32 => each(bytes, |x: u32| x / ranks as u32),
        DataType::Int64 => each(bytes, |x: i64| x / ranks as i64),
        DataType::Uint64 => each(bytes, |x: u64| x / ranks as u64),
        _ => divide_floats(datatype, bytes, ranks as f32),
    }
}
