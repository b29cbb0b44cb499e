//! The method that registers a dma-buf.

constants! {
    method: u16 = "UVERBS_METHOD_" { REG_DMABUF_MR = 4 }
    attribute: u16 = "UVERBS_ATTR_REG_DMABUF_MR_" {
        HANDLE = 0, PD_HANDLE = 1, OFFSET = 2, LENGTH = 3, IOVA = 4, FD = 5, ACCESS_FLAGS = 6,
        RESP_LKEY = 7, RESP_RKEY = 8,
    }
}
