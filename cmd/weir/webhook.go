package main

type outboundCommands struct{}
