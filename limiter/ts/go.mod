// This stub keeps node_modules out of the Go module.
module github.com/weir/weir/limiter/ts

go 1.26.0
