from oodscope.cli import main

main()
