//! The market-data feed. Each datagram holds a symbol and a price, and the gateway needs only the latest price of
//! each symbol.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::Arc;

use striped_executor::{Context, Handle, Latest};

use crate::gateway::Gateway;

pub struct Feed {
    quotes: Latest<Gateway, u8, u64>,
}

pub fn encode_quote(symbol: u8, price: u64) -> Vec<u8> {
    [&[symbol][..], &price.to_le_bytes()].concat()
}

impl Feed {
    /// `socket` must be non-blocking. A backtest passes `None`, and calls `on_packet` directly.
    pub fn new(context: &Context<Self>, gateway: &Handle<Gateway>, socket: Option<Arc<UdpSocket>>) -> Self {
        if let Some(socket) = socket {
            let reader = Arc::clone(&socket);
            let mut packet = [0; 1500];
            let receive_packet = move |feed: &mut Self| match reader.recv(&mut packet) {
                Ok(length) => {
                    feed.on_packet(&packet[..length]);
                    true
                }
                // After any other error, datagrams may still be queued.
                Err(error) => error.kind() != ErrorKind::WouldBlock,
            };
            context.poll_fd(&socket, receive_packet).expect("cannot register the socket for polling");
        }
        Self { quotes: gateway.latest(|gateway, &symbol, price| _ = gateway.prices.insert(symbol, price)) }
    }

    /// Publishes the quote in `packet`. Ignores a malformed packet, and any quote after the gateway has shut down.
    pub fn on_packet(&mut self, packet: &[u8]) {
        if let [symbol, price @ ..] = packet
            && let Ok(price) = price.try_into()
        {
            _ = self.quotes.publish(*symbol, u64::from_le_bytes(price));
        }
    }
}
