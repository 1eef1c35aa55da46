//! Element types, and what each framework calls them.

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal $torch:literal $storage:literal $numpy:literal;)*) => {
        /// An element type, under its safetensors name where it has one.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
        pub enum Dtype {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Dtype {
            pub const ALL: &[Dtype] = &[$(Self::$variant,)*];

            const fn row(self) -> (&'static str, u64, &'static str, &'static str, &'static str) {
                match self {
                    $(Self::$variant => ($name, $size, $torch, $storage, $numpy),)*
                }
            }
        }
    };
}

// Name, bytes, `torch.*` dtype, `torch.*Storage` class, numpy type code.
dtypes! {
    Bool "BOOL" 1 "bool" "Bool" "b1";
    U8 "U8" 1 "uint8" "Byte" "u1";
    I8 "I8" 1 "int8" "Char" "i1";
    U16 "U16" 2 "uint16" "" "u2";
    I16 "I16" 2 "int16" "Short" "i2";
    U32 "U32" 4 "uint32" "" "u4";
    I32 "I32" 4 "int32" "Int" "i4";
    U64 "U64" 8 "uint64" "" "u8";
    I64 "I64" 8 "int64" "Long" "i8";
    F16 "F16" 2 "float16" "Half" "f2";
    BF16 "BF16" 2 "bfloat16" "BFloat16" "";
    F32 "F32" 4 "float32" "Float" "f4";
    F64 "F64" 8 "float64" "Double" "f8";
    C32 "C32" 4 "complex32" "" "";
    C64 "C64" 8 "complex64" "ComplexFloat" "c8";
    C128 "C128" 16 "complex128" "ComplexDouble" "c16";
    F8E5M2 "F8_E5M2" 1 "float8_e5m2" "" "";
    F8E4M3 "F8_E4M3" 1 "float8_e4m3fn" "" "";
    F8E5M2Fnuz "F8_E5M2FNUZ" 1 "float8_e5m2fnuz" "" "";
    F8E4M3Fnuz "F8_E4M3FNUZ" 1 "float8_e4m3fnuz" "" "";
    F8E8M0 "F8_E8M0" 1 "float8_e8m0fnu" "" "";
    F4x2 "F4_X2" 1 "float4_e2m1fn_x2" "" "";
    Bits8 "BITS8" 1 "bits8" "" "";
    Bits16 "BITS16" 2 "bits16" "" "";
    Bits1x8 "BITS1X8" 1 "bits1x8" "" "";
    Bits2x4 "BITS2X4" 1 "bits2x4" "" "";
    Bits4x2 "BITS4X2" 1 "bits4x2" "" "";
}

impl Dtype {
    pub const fn name(self) -> &'static str {
        self.row().0
    }

    /// Bytes per element.
    pub const fn size(self) -> u64 {
        self.row().1
    }

    pub const fn torch(self) -> &'static str {
        self.row().2
    }

    /// The `X` of `torch.XStorage`. Newer dtypes have none, and are saved on untyped storages.
    pub fn torch_storage(self) -> Option<&'static str> {
        Some(self.row().3).filter(|class| !class.is_empty())
    }

    /// The numpy type code, without its byte order.
    pub fn numpy(self) -> Option<&'static str> {
        Some(self.row().4).filter(|code| !code.is_empty())
    }

    pub fn safetensors(self) -> Option<&'static str> {
        match self {
            Self::F4x2 => Some("F4"),
            Self::C32 | Self::C128 | Self::Bits8 | Self::Bits16 | Self::Bits1x8 | Self::Bits2x4 | Self::Bits4x2 => None,
            other => Some(other.name()),
        }
    }

    pub fn find(matches: impl Fn(Dtype) -> bool) -> Option<Self> {
        Self::ALL.iter().copied().find(|&dtype| matches(dtype))
    }

    /// The type of a complex number's halves; any other type is its own.
    pub const fn component(self) -> Self {
        match self {
            Self::C32 => Self::F16,
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// Whether this is one of the four float types that casts apply to.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    pub fn is_float8(self) -> bool {
        self.name().starts_with("F8")
    }

    /// Booleans count too.
    pub const fn is_integer(self) -> bool {
        self.is_signed_integer() || matches!(self, Self::Bool | Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    pub const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
