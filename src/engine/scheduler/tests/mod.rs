mod caching;
mod histories;
mod memory;
mod steps;
mod world;
