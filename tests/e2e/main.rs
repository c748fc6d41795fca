//! What clients, operators and policy authors get from the real binary.

mod admin;
mod applies;
mod backends;
mod cache;
mod cli;
mod encrypted;
mod failover;
mod health;
mod hostile_policies;
mod lifecycle;
mod link_local;
mod manual;
mod monitoring;
mod networks;
mod peers;
mod policies;
mod policy_follow_ups;
mod policy_kit;
mod proxy_in;
mod resolvers;
mod retained;
mod reverse_zones;
mod soak;
mod streams;
mod transports;
mod wire;
