//! One operation on arrays, checked and ready to run without the GIL.

use nccl_stub::{Communicator, Group, Op, Result};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Access, Array};
use crate::error::{OrRaise, integer, integers, refusal};
use crate::export::Item;

/// What a Python argument is for.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Source,
    Target,
    Operator,
    Root,
    Counts,
}

/// A call of one of the communicator's methods on arrays. It keeps the arrays alive.
#[pyclass(frozen, module = "nccl_stub._native")]
pub struct Operation {
    method: Method,
    source: Array,
    target: Array,
    op: Op,
    /// The root or the peer.
    root: usize,
    /// The lists of counts and displacements, in the method's order.
    lists: Vec<Vec<usize>>,
}

/// Lists the methods that a communicator and a group share, with the roles of their arguments in order.
macro_rules! methods {
    ($($name:ident($($role:ident $($list:literal)?),*);)*) => {
        #[expect(non_camel_case_types, reason = "they are the methods' own names")]
        #[derive(Clone, Copy)]
        enum Method { $($name),* }

        fn signature(name: &str) -> Option<(Method, &'static [Role])> {
            match name {
                $(stringify!($name) => Some((Method::$name, &[$(Role::$role),*])),)*
                _ => None,
            }
        }

        impl Operation {
            pub fn name(&self) -> &'static str {
                match self.method {
                    $(Method::$name => stringify!($name),)*
                }
            }

            pub fn run(&self, comm: &Communicator) -> Result<()> {
                let (source, mut target) = self.buffers()?;
                match self.method {
                    $(Method::$name => comm.$name($(argument!(self, (&source), (&mut target), $role $($list)?)),*),)*
                }
            }

            fn add_to<'a>(&self, group: &mut Group<'a>, (source, target): &'a mut Buffers<'_>) -> Result<()> {
                match self.method {
                    $(Method::$name => group.$name($(argument!(self, (&*source), target, $role $($list)?)),*),)*
                }
            }
        }
    };
}

/// The value to pass for an argument of the given role.
macro_rules! argument {
    ($this:ident, $source:expr, $target:expr, Source) => {
        $source
    };
    ($this:ident, $source:expr, $target:expr, Target) => {
        $target
    };
    ($this:ident, $source:expr, $target:expr, Operator) => {
        $this.op
    };
    ($this:ident, $source:expr, $target:expr, Root) => {
        $this.root
    };
    ($this:ident, $source:expr, $target:expr, Counts $list:literal) => {
        &$this.lists[$list]
    };
}

methods! {
    all_reduce(Source, Target, Operator);
    all_reduce_in_place(Target, Operator);
    reduce(Source, Target, Operator, Root);
    reduce_in_place(Target, Operator, Root);
    scan(Source, Target, Operator);
    scan_in_place(Target, Operator);
    exclusive_scan(Source, Target, Operator);
    exclusive_scan_in_place(Target, Operator);
    broadcast(Source, Target, Root);
    broadcast_in_place(Target, Root);
    all_gather(Source, Target);
    all_gather_in_place(Target);
    reduce_scatter(Source, Target, Operator);
    reduce_scatter_in_place(Target, Operator);
    all_to_all(Source, Target);
    all_to_all_in_place(Target);
    gather(Source, Target, Root);
    gather_in_place(Target, Root);
    scatter(Source, Target, Root);
    scatter_in_place(Target, Root);
    all_gather_v(Source, Target, Counts 0);
    all_gather_v_in_place(Target, Counts 0);
    reduce_scatter_v(Source, Target, Counts 0, Operator);
    reduce_scatter_v_in_place(Target, Counts 0, Operator);
    all_to_all_v(Source, Counts 0, Counts 1, Target, Counts 2, Counts 3);
    send(Source, Root);
    recv(Target, Root);
}

type Buffers<'a> = (nccl_stub::RawBuffer<'a>, nccl_stub::RawBufferMut<'a>);

impl Operation {
    /// Reads the arguments of the method `name`, for a communicator on `device`.
    pub fn new(name: &str, arguments: &Bound<'_, PyTuple>, device: Option<usize>) -> PyResult<Self> {
        let py = arguments.py();
        let (method, roles) = signature(name).filter(|(_, roles)| roles.len() == arguments.len()).ok_or_else(|| {
            refusal(py, format_args!("{name}: there is no such method with {} arguments", arguments.len()))
        })?;
        let has_two_arrays = roles.contains(&Role::Source) && roles.contains(&Role::Target);
        // In a method with a root, a rank may pass `None` for the array that only the root uses.
        let takes_none = has_two_arrays && roles.contains(&Role::Root);
        let source_name = if has_two_arrays { "the send buffer" } else { "the buffer" };
        let target_name = if has_two_arrays { "the receive buffer" } else { "the buffer" };

        let mut source = None;
        let mut target = None;
        let mut op = None;
        let mut root = 0;
        let mut lists = Vec::new();
        for (role, value) in roles.iter().zip(arguments.iter_borrowed()) {
            match role {
                Role::Source | Role::Target if takes_none && value.is_none() => {}
                Role::Source => {
                    source = Some(Array::new(&value, Access::Read, device, format_args!("{name}: {source_name}"))?);
                }
                Role::Target => {
                    target = Some(Array::new(&value, Access::Write, device, format_args!("{name}: {target_name}"))?);
                }
                Role::Operator => op = Some(operator(&value)?),
                Role::Root => root = integer("rank", &value)?,
                Role::Counts => lists.push(integers("the count or displacement", &value)?),
            }
        }
        // The crate ignores a buffer that this rank does not use, if it is of the same type.
        let (source, target) = match (source, target) {
            (Some(source), Some(target)) => (source, target),
            (None, Some(target)) => (target.empty_like(), target),
            (Some(source), None) => {
                let target = source.empty_like();
                (source, target)
            }
            (None, None) => return Err(refusal(py, format_args!("{name}: both buffers are None"))),
        };
        if let Err(why) = check_items(source.item, target.item, op) {
            return Err(refusal(py, format_args!("{name}: {why}")));
        }
        Ok(Self { method, source, target, op: op.unwrap_or(Op::Sum), root, lists })
    }

    /// The array that is only read. It is empty if the operation has none.
    pub fn source(&self) -> &Array {
        &self.source
    }

    /// The array that is written. It is empty if the operation has none.
    pub fn target(&self) -> &Array {
        &self.target
    }

    pub fn op(&self) -> Op {
        self.op
    }

    fn buffers(&self) -> Result<Buffers<'_>> {
        Ok((self.source.as_source()?, self.target.as_target()?))
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.method, Method::send | Method::recv)
    }

    pub fn is_on_device(&self) -> bool {
        self.source.device.is_some() || self.target.device.is_some()
    }

    /// Whether an array's library would not wait for this operation's device work, so that the call has to.
    pub fn must_be_awaited(&self) -> bool {
        [&self.source, &self.target].iter().any(|array| array.device.is_some_and(|place| !place.is_own_stream))
    }

    pub fn run_together(operations: &[Py<Self>], comm: &Communicator) -> Result<()> {
        let operations = operations.iter().map(Py::get);
        let mut buffers = operations.clone().map(Self::buffers).collect::<Result<Vec<_>>>()?;
        let mut each = operations.zip(&mut buffers);
        comm.group(|group| each.try_for_each(|(operation, buffers)| operation.add_to(group, buffers)))
    }
}

/// Checks that both arrays hold the same items, and that the operator can reduce those. The error says why not.
#[inline]
fn check_items(sent: Item, received: Item, op: Option<Op>) -> std::result::Result<(), String> {
    if sent != received {
        return Err(format!("the send buffer holds {sent} but the receive buffer {received}"));
    }
    let Some(op) = op else { return Ok(()) };
    let Item::Number(data_type) = sent else { return Err(format!("{op} needs integers or floats, not {sent}")) };
    if matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor) && data_type.is_float() {
        return Err(format!("{op} needs integers, not {sent}"));
    }
    Ok(())
}

fn operator(name: &Bound<'_, PyAny>) -> PyResult<Op> {
    match name.extract()? {
        // Parsing allocates, which the default need not pay for.
        "sum" => Ok(Op::Sum),
        other => other.parse().or_raise(name.py()),
    }
}
