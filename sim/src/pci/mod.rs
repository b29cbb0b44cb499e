//! The PCI face.
