package main

type consumerCommands struct{}
