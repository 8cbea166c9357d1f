//! A WebSocket that is closed for a bad frame says what kind of fault it was.

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

#[tokio::test]
async fn each_kind_of_bad_frame_has_its_close_code() {
    let dsh = Dsh::start(Chat, "").await;
    let frames: [(&str, &[u8], u16); 5] = [
        ("no mask", &[0x81, 0x01, b'x'], 1002),
        ("a reserved bit", &[0xC1, 0x80, 0, 0, 0, 0], 1002),
        ("an unknown opcode", &[0x83, 0x80, 0, 0, 0, 0], 1002),
        ("bad UTF-8", &[0x81, 0x81, 0, 0, 0, 0, 0xFF], 1007),
        ("a megabyte", &[0x81, 0xFF, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0, 0, 0], 1009),
    ];
    for (fault, frame, code) in frames {
        let mut socket = Viewer::connect(&dsh.url, "mux").await.unwrap().socket;
        socket.get_mut().write_all(frame).await.unwrap();
        let answer = tokio::time::timeout(PATIENCE, socket.next()).await.unwrap();
        let Some(Ok(Message::Close(Some(close)))) = answer else { panic!("{fault}: {answer:?}") };
        assert_eq!(u16::from(close.code), code, "{fault}");
    }
}
