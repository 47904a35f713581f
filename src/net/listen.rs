//! Listening on a port as Java does, for sources and the monitor.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, TcpSocket, UdpSocket};

use crate::base::limits::WAITING_DATAGRAMS;

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    /// Keeps `0.0.0.0` from serving IPv6 too.
    pub ipv4_only: bool,
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

pub async fn listen_on(endpoint: &Endpoint) -> io::Result<TcpListener> {
    bind(endpoint, listen_at).await
}

pub async fn bind_udp(endpoint: &Endpoint) -> io::Result<UdpSocket> {
    bind(endpoint, bind_udp_at).await
}

/// As in Java, `0.0.0.0` serves IPv6 too, on a machine that has it.
async fn bind<T>(endpoint: &Endpoint, bind_at: fn(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    let addresses = tokio::net::lookup_host((endpoint.host.trim_matches(['[', ']']), endpoint.port)).await?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
    if address.ip() == Ipv4Addr::UNSPECIFIED && !endpoint.ipv4_only {
        match bind_at(SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), endpoint.port)) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {}
            result => return result,
        }
    }
    bind_at(address)
}

fn bind_udp_at(address: SocketAddr) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // The kernel gives no more than its setting `net.core.rmem_max`.
    sockopt::set_socket_recv_buffer_size(&socket, WAITING_DATAGRAMS)?;
    rustix::net::bind(&socket, &address)?;
    UdpSocket::from_std(socket.into())
}

/// How many datagrams the kernel has dropped since the socket was made. The count wraps.
pub fn dropped_datagrams(socket: &UdpSocket) -> Option<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut counts = [0_u32; DROPS + 1];
    let mut len = size_of_val(&counts) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes into `counts`.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            counts.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    (result == 0).then_some(counts[DROPS])
}

fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}
