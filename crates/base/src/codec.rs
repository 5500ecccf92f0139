//! A program as bytes, for plug-ins, plan caches and bug reports.
//!
//! ```text
//! program      "TPRG", version, count, storage.., count, instruction..
//! storage      kind, bytes
//! instruction  op, count, input view.., output view
//! op           tag, then its parameters in the order of their declaration
//! view         storage, offset, GGUF type id, rank, length.., stride..
//! ```
//!
//! Floats are four little-endian bytes, and all other numbers are unsigned LEB128 in its shortest form. So equal
//! bytes mean equal programs, bit for bit, and the reverse. Tags are never reused.

use crate::{
    Attention, DType, Dims, Error, ErrorKind, Gives, MAX_RANK, Mask, Op, Program, Recurrence, ReduceOp, Result, Rope,
    RopeLayout, StorageId, StorageKind, View, ensure,
};

const MAGIC: &[u8; 4] = b"TPRG";
const VERSION: usize = 1;

/// No op takes more.
const MAX_INPUTS: usize = 9;

impl Program {
    /// The program in a compact form that [`from_bytes`](Self::from_bytes) reads on any machine.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        VERSION.put(&mut out);
        self.storages().len().put(&mut out);
        for storage in self.storages() {
            storage.kind.put(&mut out);
            storage.bytes.put(&mut out);
        }
        self.instructions().len().put(&mut out);
        for instruction in self.instructions() {
            instruction.op.put(&mut out);
            instruction.inputs.len().put(&mut out);
            instruction.views().for_each(|view| view.put(&mut out));
        }
        out
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, checking each instruction as [`push`](Self::push) does.
    ///
    /// Any bytes may be given: time and memory grow with their length, never with a count that they claim. The error
    /// is [`ErrorKind::Unsupported`] for another version of the format, and [`ErrorKind::Malformed`] otherwise.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut rest = bytes;
        read_program(&mut rest).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => error,
            _ => Error::malformed(format!("not a valid program, near byte {}: {error}", bytes.len() - rest.len())),
        })
    }
}

fn read_program(rest: &mut &[u8]) -> Result<Program> {
    ensure!(take(rest)? == *MAGIC, "it does not start with TPRG");
    let version = usize::get(rest)?;
    if version != VERSION {
        return Err(Error::unsupported(format!("the program has format {version}, and this release reads {VERSION}")));
    }
    let mut program = Program::new();
    for _ in 0..usize::get(rest)? {
        program.add_storage(Field::get(rest)?, Field::get(rest)?);
    }
    for _ in 0..usize::get(rest)? {
        let (op, count) = (Op::get(rest)?, usize::get(rest)?);
        ensure!(count <= MAX_INPUTS, "{}: {count} is the wrong number of inputs", op.name());
        let inputs = (0..count).map(|_| View::get(rest)).collect::<Result<Vec<_>>>()?;
        program.push(op, &inputs, View::get(rest)?)?;
    }
    ensure!(rest.is_empty(), "{} more bytes follow its end", rest.len());
    Ok(program)
}

fn take<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N]> {
    let (first, after) = rest.split_first_chunk().ok_or_else(|| Error::invalid("it is cut short"))?;
    *rest = after;
    Ok(*first)
}

pub(crate) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(rest: &mut &[u8]) -> Result<Self>;
}

impl Field for usize {
    fn put(&self, out: &mut Vec<u8>) {
        let mut left = *self;
        while left >= 0x80 {
            out.push(left as u8 | 0x80);
            left >>= 7;
        }
        out.push(left as u8);
    }

    fn get(rest: &mut &[u8]) -> Result<Self> {
        let mut value = 0;
        for shift in (0..Self::BITS).step_by(7) {
            let [byte] = take(rest)?;
            let bits = Self::from(byte & 0x7f);
            if (bits << shift) >> shift != bits {
                break;
            }
            value |= bits << shift;
            if byte < 0x80 {
                ensure!(byte != 0 || shift == 0, "a number is not in its shortest form");
                return Ok(value);
            }
        }
        Err(Error::invalid("a number is too large for this machine"))
    }
}

impl Field for f32 {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self.to_le_bytes());
    }

    fn get(rest: &mut &[u8]) -> Result<Self> {
        take(rest).map(Self::from_le_bytes)
    }
}

impl Field for View {
    fn put(&self, out: &mut Vec<u8>) {
        let head = [self.storage.0, self.offset, self.dtype.id() as usize, self.rank()];
        head.iter().chain(&self.shape[..]).chain(&self.strides[..]).for_each(|number| number.put(out));
    }

    fn get(rest: &mut &[u8]) -> Result<Self> {
        let (storage, offset, id, rank) = (usize::get(rest)?, usize::get(rest)?, usize::get(rest)?, usize::get(rest)?);
        let dtype = u32::try_from(id).ok().and_then(DType::from_id);
        let dtype = dtype.ok_or_else(|| Error::invalid(format!("{id} is no known type")))?;
        ensure!(rank <= MAX_RANK, "a view has {rank} axes, and the limit is {MAX_RANK}");
        let mut dims = || Dims::new(&(0..rank).map(|_| usize::get(rest)).collect::<Result<Vec<_>>>()?);
        Ok(Self { storage: StorageId(storage), offset, dtype, shape: dims()?, strides: dims()? })
    }
}

/// Both directions from one table. A line is a tag, the fields that follow it, and a form that serves as a pattern
/// and as an expression. A variant with no line does not compile.
macro_rules! tagged {
    ($type:ident { $($tag:literal $($field:ident)* => ($($form:tt)+),)+ }) => {
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $($($form)+ => {
                        usize::put(&$tag, out);
                        $($field.put(out);)*
                    })+
                }
            }

            fn get(rest: &mut &[u8]) -> $crate::Result<Self> {
                match usize::get(rest)? {
                    $($tag => {
                        $(let $field = Field::get(rest)?;)*
                        Ok($($form)+)
                    })+
                    tag => Err($crate::Error::invalid(format!("{tag} is no known {}", stringify!($type)))),
                }
            }
        }
    };
}

pub(crate) use tagged;

tagged!(Op {
    0 => (Self::Copy),
    1 op => (Self::Unary(op)),
    2 op => (Self::Binary(op)),
    3 op axis => (Self::Reduce { op, axis }),
    4 eps => (Self::RmsNorm { eps }),
    5 => (Self::Softmax),
    6 k => (Self::TopK { k }),
    7 => (Self::MatMul),
    8 => (Self::ExpertMatMul),
    9 => (Self::GetRows),
    10 => (Self::SetRows),
    11 layout dims base scale magnitude => (Self::Rope(Rope { layout, dims, base, scale, magnitude })),
    13 id => (Self::Custom(id)),
    14 scale mask soft_cap has_sinks page_len => (Self::Attention(Attention { scale, mask, soft_cap, has_sinks, page_len })),
    15 recurrence gives => (Self::Recurrence(recurrence, gives)),
    16 => (Self::Sample),
});

tagged!(ReduceOp { 0 => (Self::Sum), 1 => (Self::Max), });
tagged!(RopeLayout { 0 => (Self::Interleaved), 1 => (Self::Halves), 2 => (Self::Sectioned), });
tagged!(Mask { 0 => (Self::None), 1 => (Self::Additive), 2 => (Self::Causal), 3 => (Self::Ranges), });
tagged!(Recurrence { 0 scale => (Self::Linear { scale }), 1 scale => (Self::Delta { scale }), 2 => (Self::Convolution), });
tagged!(Gives { 0 => (Self::Results), 1 => (Self::States), });
tagged!(bool { 0 => (false), 1 => (true), });
tagged!(StorageKind { 0 => (Self::External), 1 => (Self::Temporary), });
