//! The embedded face.
