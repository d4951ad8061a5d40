//! loom models of the protocols, which run the production code. Run them with `tools/loom.py`.

mod conflation;
mod fixture;
mod overload;
mod protocols;
mod replay;
pub(crate) mod shims;
