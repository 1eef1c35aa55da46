//! Executes the opcodes of pickle protocols 0 to 5 into a graph, within fixed limits.
//!
//! The input is not trusted. Whatever it holds:
//!
//! - Nothing is imported or called. A global is only a name, and a call only a node.
//! - Every [`Item::Node`] is the index of a node that exists, since only `add` makes one and none is ever removed.
//! - Marks never lie above the top of the stack, since nothing below the newest is popped.
//! - At most [`INLINE`] bytes are allocated on the word of a declared length. A longer string stays in the file.
//! - Nothing recurses, and an opcode pushes at most one item, so the limit on opcodes also bounds the stack.
//!
//! The graph may share nodes and have cycles, so whoever walks it must bound their own depth and work.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};

use num_bigint::BigInt;

use super::graph::{Call, Data, Item, Node, Pickle};
use super::{globals, text};
use crate::formats::error::{ReadError, Result, corrupt, within};
use crate::formats::region::RegionReader;
use crate::formats::{Region, limits};

/// Longer strings are not loaded.
const INLINE: u64 = 8192;

struct Machine<'a> {
    source: &'a Region,
    input: BufReader<RegionReader>,
    /// The offset in `source` of the next byte that `input` gives.
    position: u64,
    /// The bytes of long strings, which do not count towards the limit on the pickle's size.
    skipped: u64,
    nodes: Vec<Node>,
    stack: Vec<Item>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u32, Item>,
}

impl Pickle {
    /// Reads the pickle at the start of `source`.
    pub fn parse(source: &Region) -> Result<Self> {
        let mut machine = Machine {
            source,
            input: BufReader::new(source.reader()),
            position: 0,
            skipped: 0,
            nodes: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        for _ in 0..limits::PICKLE_OPCODES {
            let [opcode] = machine.take()?;
            if opcode == b'.' {
                return Ok(Self { root: machine.pop()?, len: machine.position, nodes: machine.nodes });
            }
            machine.step(opcode)?;
            within(machine.position - machine.skipped, limits::STRUCTURE_BYTES, "the size of the pickle in bytes")?;
        }
        Err(ReadError::Limit { what: "the number of pickle opcodes", limit: limits::PICKLE_OPCODES })
    }
}

impl Machine<'_> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        let item = match opcode {
            b'N' => Item::None,
            0x88 | 0x89 => Item::Bool(opcode == 0x88),
            b'K' => Item::Int(self.unsigned::<1>()? as i64),
            b'M' => Item::Int(self.unsigned::<2>()? as i64),
            b'J' => Item::Int(i32::from_le_bytes(self.take()?).into()),
            b'G' => Item::Float(f64::from_be_bytes(self.take()?)),
            b'I' | b'L' | b'F' => self.text_number(opcode)?,
            0x8a => self.unsigned::<1>().and_then(|len| self.long(len))?,
            0x8b => self.unsigned::<4>().and_then(|len| self.long(len))?,

            0x8c => self.string::<1>(Node::Text)?,
            b'X' => self.string::<4>(Node::Text)?,
            0x8d => self.string::<8>(Node::Text)?,
            b'C' => self.string::<1>(Node::Bytes)?,
            b'B' => self.string::<4>(Node::Bytes)?,
            0x8e | 0x96 => self.string::<8>(Node::Bytes)?,
            b'U' => self.string::<1>(Node::OldString)?,
            b'T' => self.string::<4>(Node::OldString)?,
            b'S' => self.escaped(text::unquote, Node::OldString)?,
            b'V' => self.escaped(text::unescape_unicode, Node::Text)?,

            b')' | b']' | 0x8f => self.add(Node::List(Vec::new()))?,
            b'}' => self.add(Node::Dict(Vec::new()))?,
            b't' | b'l' | 0x91 => self.marked().and_then(|items| self.add(Node::List(items)))?,
            0x85..=0x87 => self.last(usize::from(opcode - 0x84)).and_then(|items| self.add(Node::List(items)))?,
            b'd' => {
                let entries = self.marked().and_then(|items| self.paired(&items))?;
                self.add(Node::Dict(entries))?
            }

            b'c' => self.named_global()?,
            0x93 => {
                let names = self.last(2)?;
                let name = |item| match item {
                    Item::Node(index) => match &self.nodes[index as usize] {
                        Node::Text(Data::Inline(name)) => Some(name.to_vec()),
                        _ => None,
                    },
                    _ => None,
                };
                let (module, name) =
                    name(names[0]).zip(name(names[1])).ok_or_else(|| self.broken("a nameless global"))?;
                self.global(&module, &name)?
            }
            0x82 => self.extension::<1>()?,
            0x83 => self.extension::<2>()?,
            0x84 => self.extension::<4>()?,
            b'R' | 0x81 => self.last(2).and_then(|items| self.call(items[0], items[1]))?,
            0x92 => self.last(3).and_then(|items| self.call(items[0], items[1]))?,
            b'i' | b'o' => {
                let mut arguments = self.marked()?;
                let class = match opcode {
                    b'i' => self.named_global()?,
                    _ if arguments.is_empty() => return Err(self.broken("an object without a class")),
                    _ => arguments.remove(0),
                };
                let arguments = self.add(Node::List(arguments))?;
                self.call(class, arguments)?
            }
            b'Q' => self.pop().and_then(|id| self.add(Node::Persistent(id)))?,
            b'P' => {
                self.escaped(|line| Some(line.to_vec()), Node::Text).and_then(|id| self.add(Node::Persistent(id)))?
            }

            b'2' => self.top()?,
            b'g' | b'h' | b'j' => {
                let key = self.memo_key(opcode)?;
                *self.memo.get(&key).ok_or_else(|| self.broken("a reference to nothing"))?
            }
            _ => return self.modify(opcode),
        };
        self.stack.push(item);
        Ok(())
    }

    /// The opcodes that push nothing.
    fn modify(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 if self.unsigned::<1>()? <= 5 => {}
            0x95 => drop(self.take::<8>()?),
            0x98 => {}
            b'(' => self.marks.push(self.stack.len()),
            b'0' if self.marks.last() == Some(&self.stack.len()) => drop(self.marks.pop()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.marked()?),
            b'p' | b'q' | b'r' | 0x94 => {
                let key = self.memo_key(opcode)?;
                self.memo.insert(key, self.top()?);
                within(self.memo.len() as u64, limits::PICKLE_OBJECTS as u64, "the number of pickled objects")?;
            }
            b'a' | b'e' | 0x90 => {
                let items = if opcode == b'a' { self.last(1)? } else { self.marked()? };
                match self.target()? {
                    Node::List(list) => list.extend(items),
                    Node::Call(call) => call.items.extend(items),
                    _ => return Err(self.broken("an append to something that is no list")),
                }
            }
            b's' | b'u' => {
                let items = if opcode == b's' { self.last(2)? } else { self.marked()? };
                let entries = self.paired(&items)?;
                match self.target()? {
                    Node::Dict(dict) => dict.extend(entries),
                    Node::Call(call) => call.entries.extend(entries),
                    _ => return Err(self.broken("an entry for something that is no dict")),
                }
            }
            b'b' => {
                let state = self.pop()?;
                match self.target()? {
                    Node::Call(call) => call.state = state,
                    _ => return Err(self.broken("a state for something that is no object")),
                }
            }
            0x97 => return Err(ReadError::Unsupported("this pickle's buffers were saved outside it".into())),
            _ => return Err(self.broken(&format!("the unknown opcode {opcode:#04x}"))),
        }
        Ok(())
    }

    fn broken(&self, what: &str) -> ReadError {
        corrupt(format!("its pickle has {what} near byte {}", self.position))
    }

    fn fill(&mut self, into: &mut [u8]) -> Result<()> {
        self.position += into.len() as u64;
        self.input.read_exact(into).map_err(|error| ReadError::decoding("its pickle", error))
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn unsigned<const N: usize>(&mut self) -> Result<u64> {
        Ok(self.take::<N>()?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        self.position += self.input.by_ref().take(limits::STRUCTURE_BYTES + 1).read_until(b'\n', &mut line)? as u64;
        within(line.len() as u64, limits::STRUCTURE_BYTES, "the size of the pickle in bytes")?;
        if line.pop() == Some(b'\n') { Ok(line) } else { Err(ReadError::Truncated("its pickle".into())) }
    }

    fn data(&mut self, len: u64) -> Result<Data> {
        if len <= INLINE {
            let mut bytes = vec![0; len as usize];
            self.fill(&mut bytes)?;
            return Ok(Data::Inline(bytes.into()));
        }
        let region = self.source.slice(self.position, len, "its pickle")?;
        self.input.seek_relative(len as i64)?;
        self.position += len;
        self.skipped += len;
        Ok(Data::Spooled(region))
    }

    fn string<const N: usize>(&mut self, kind: fn(Data) -> Node) -> Result<Item> {
        let data = self.unsigned::<N>().and_then(|len| self.data(len))?;
        self.add(kind(data))
    }

    fn escaped(&mut self, decode: fn(&[u8]) -> Option<Vec<u8>>, kind: fn(Data) -> Node) -> Result<Item> {
        let bytes = decode(&self.line()?).ok_or_else(|| self.broken("an invalid string"))?;
        self.add(kind(Data::Inline(bytes.into())))
    }

    fn long(&mut self, len: u64) -> Result<Item> {
        let Data::Inline(bytes) = self.data(len)? else { return Ok(Item::Float(f64::NAN)) };
        self.integer(&BigInt::from_signed_bytes_le(&bytes))
    }

    /// An integer too large for 64 bits becomes its digits, which are exact both as a key and as a plain value.
    fn integer(&mut self, number: &BigInt) -> Result<Item> {
        match i64::try_from(number) {
            Ok(small) => Ok(Item::Int(small)),
            Err(_) => self.add(Node::Text(Data::Inline(number.to_string().into_bytes().into()))),
        }
    }

    /// A number that protocol 0 spells on a line.
    fn text_number(&mut self, opcode: u8) -> Result<Item> {
        let line = self.line()?;
        let text = str::from_utf8(&line).unwrap_or_default().trim().trim_end_matches('L');
        match (opcode, text) {
            (b'I', "00") => Ok(Item::Bool(false)),
            (b'I', "01") => Ok(Item::Bool(true)),
            (b'F', _) if let Ok(number) = text.parse() => Ok(Item::Float(number)),
            (b'I' | b'L', _)
                if text.len() as u64 <= INLINE
                    && let Ok(number) = text.parse() =>
            {
                self.integer(&number)
            }
            _ => Err(self.broken("an invalid number")),
        }
    }

    fn memo_key(&mut self, opcode: u8) -> Result<u32> {
        match opcode {
            0x94 => Ok(self.memo.len() as u32),
            b'q' | b'h' => Ok(self.unsigned::<1>()? as u32),
            b'r' | b'j' => Ok(self.unsigned::<4>()? as u32),
            _ => String::from_utf8_lossy(&self.line()?).trim().parse().map_err(|_| self.broken("an invalid reference")),
        }
    }

    fn named_global(&mut self) -> Result<Item> {
        let module = self.line()?;
        let name = self.line()?;
        self.global(&module, &name)
    }

    fn global(&mut self, module: &[u8], name: &[u8]) -> Result<Item> {
        within((module.len() + name.len()) as u64, 512, "the length of a pickled class's name")?;
        self.add(Node::Global(
            globals::canonical(&String::from_utf8_lossy(module), &String::from_utf8_lossy(name)).into(),
        ))
    }

    fn extension<const N: usize>(&mut self) -> Result<Item> {
        let code = self.unsigned::<N>()?;
        self.global(b"copyreg", format!("extension_{code}").as_bytes())
    }

    fn call(&mut self, callable: Item, arguments: Item) -> Result<Item> {
        self.add(Node::Call(Box::new(Call {
            callable,
            arguments,
            state: Item::None,
            items: Vec::new(),
            entries: Vec::new(),
        })))
    }

    fn add(&mut self, node: Node) -> Result<Item> {
        self.nodes.push(node);
        within(self.nodes.len() as u64, limits::PICKLE_OBJECTS as u64, "the number of pickled objects")?;
        Ok(Item::Node(self.nodes.len() as u32 - 1))
    }

    /// Where the last `count` items start. Nothing below the newest mark may be touched.
    fn start_of_last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&start| start >= floor).ok_or_else(|| self.broken("an empty stack"))
    }

    fn last(&mut self, count: usize) -> Result<Vec<Item>> {
        let start = self.start_of_last(count)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn top(&self) -> Result<Item> {
        Ok(self.stack[self.start_of_last(1)?])
    }

    fn pop(&mut self) -> Result<Item> {
        self.top().inspect(|_| self.stack.truncate(self.stack.len() - 1))
    }

    fn marked(&mut self) -> Result<Vec<Item>> {
        let start = self.marks.pop().ok_or_else(|| self.broken("no mark"))?;
        Ok(self.stack.drain(start..).collect())
    }

    fn paired(&self, items: &[Item]) -> Result<Vec<(Item, Item)>> {
        match items.as_chunks() {
            (pairs, []) => Ok(pairs.iter().map(|&[key, value]| (key, value)).collect()),
            _ => Err(self.broken("a key without a value")),
        }
    }

    fn target(&mut self) -> Result<&mut Node> {
        match self.top()? {
            Item::Node(index) => Ok(&mut self.nodes[index as usize]),
            _ => Err(self.broken("a change to a number")),
        }
    }
}
