//! Public handles.
