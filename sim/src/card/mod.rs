//! The card behind both faces.
